"""The documented Python export API."""
