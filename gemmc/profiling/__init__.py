"""`gemmc.profile`: where a call's time goes, and how near each kernel is to the machine's limits."""
