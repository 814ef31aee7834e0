"""The blocking classes, which `scripts/generate` derives from the asyncio ones."""
