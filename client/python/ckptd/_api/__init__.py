"""The functions and classes that `ckptd` exports, apart from those that go into a state."""
