"""What the gateway adds to a request, in time and in CPU, beside a direct call to the same backend."""
