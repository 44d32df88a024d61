"""The verdict: replays a deployed policy on recorded episodes, and says whether it has learned."""
