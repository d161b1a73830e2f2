"""PEFT models: frozen bases, adapters and their export."""
