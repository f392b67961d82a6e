"""Users' accounts at other services. Authlib, httpx2 and cryptography load only on first use."""
