"""Every change that we make to the code which Inductor generates for itself."""
