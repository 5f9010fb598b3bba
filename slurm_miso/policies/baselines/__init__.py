"""The policies that the default one is compared with."""
