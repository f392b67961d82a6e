"""Ciel tools that fetch public web pages and APIs."""
