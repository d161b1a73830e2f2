"""Crashes, full disks, damage and retention, as a user of the package meets them."""
