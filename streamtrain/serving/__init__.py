"""Serves a policy over a websocket, in openpi's protocol. An export is served without TensorFlow."""
