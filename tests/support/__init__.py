"""What the tests share. Nothing here is imported by the package."""
