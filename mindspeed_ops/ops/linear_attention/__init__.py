"""The gated delta rule and KDA, chunked and recurrent, with their convolution and gates."""
