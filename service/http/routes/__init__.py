"""One module for each family of routes, with its `routes` table and its OpenAPI `PATHS`."""
