"""What the commands build on, beside their options and their output."""
