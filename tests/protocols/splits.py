def splits(data):
    """`data` cut in two at every byte, and then byte by byte."""
    for at in range(len(data) + 1):
        yield [data[:at], data[at:]]
    yield [data[at : at + 1] for at in range(len(data))]


def decode(decoder, pieces):
    return [event for piece in pieces for event in decoder.receive(piece)]
