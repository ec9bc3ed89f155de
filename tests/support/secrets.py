"""Secrets that are hard to mask: one of several lines, a long one, and one whose characters get escaped."""

PEM = "-----BEGIN KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\nQx7z\n-----END KEY-----\n"
LONG = "tok_" + "".join(f"{number:04x}" for number in range(200))
ODD = "AbC+dEf/12 é😀&<'\"\\=="
