"""The asyncio classes. `scripts/generate` derives the blocking ones from them."""
