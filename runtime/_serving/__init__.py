"""The plug-ins for serving engines. `_gemmsmith_serve.py` loads one when GEMMSMITH_SERVE=1."""
