"""A group becomes C or CUDA source: group -> loop nest -> schedule -> text."""
