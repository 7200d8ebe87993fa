"""Generated shell programs, run with kubectl on the stock node and under streamsrv.

The generator knows each program's true output, exit code, files and processes, and streamsrv must
always give those. The stock node may depart from them only as `intended.py` lists. A program that
it gets wrong in another way is printed, and run there once more. Seeds alternate between SPDY and
WebSocket, and the latter avoid what an API server's translator mishandles on either node.
"""
