"""The gateway beside proxies that verify nothing."""
