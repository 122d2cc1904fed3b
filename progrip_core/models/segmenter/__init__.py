"""The prompted segmenter: a point U-Net, and a decoder that gives three scored masks for any point."""
