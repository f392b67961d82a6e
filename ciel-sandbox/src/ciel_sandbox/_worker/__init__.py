"""What runs inside the sandbox. It needs only ciel-core there, and is never imported here."""
