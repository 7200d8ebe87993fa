"""An ssh server that runs in the client, and turns each channel into an exec or a forward.

It needs asyncssh, and so runs under asyncio. The cluster authorizes and audits each channel.
"""
