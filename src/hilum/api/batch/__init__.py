"""The resumable batch job behind `predict`, on this machine or on a Ray cluster."""
