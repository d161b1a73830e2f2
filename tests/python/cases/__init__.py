"""What trainers hand over in practice, through the real libraries and the public API."""
