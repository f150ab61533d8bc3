"""The engine protocol, its adapters, and spaces."""
