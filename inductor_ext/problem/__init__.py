"""What is to be computed: operands, epilogue and prologue. No kernel text and no timing."""
