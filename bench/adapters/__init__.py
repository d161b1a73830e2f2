"""Each framework's own save beside its ckptd adapter's."""
