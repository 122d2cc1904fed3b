"""Transfer of source appearance: correspondences, and one UV layout per part with a baked atlas per instance."""
