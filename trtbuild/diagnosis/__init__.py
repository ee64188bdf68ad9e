"""Why a model cannot be exported or built. Nothing here runs while all goes well."""
