"""Makes the runs that the judge asks for, in this process or on ranks."""
