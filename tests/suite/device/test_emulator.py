"""What a program does with the emulator's tensors, beside ops."""


def test_a_tensor_keeps_its_values_however_it_is_copied(shell):
    script = """
        import copy, io, pickle, torch
        from greenproof import emulator
        emulator.install("sim-cuda")

        def saved(x, **options):
            torch.save(x, stream := io.BytesIO(), **options)
            return torch.load(io.BytesIO(stream.getvalue()))

        x = torch.arange(6.0).to("sim")[1::2]
        legacy = saved(x, _use_new_zipfile_serialization=False)
        for each in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), saved(x), legacy:
            print(each.device.type, each.tolist())
    """
    seen = shell.python(shell.write("copying.py", script)).out.splitlines()
    assert seen == ["sim [1.0, 3.0, 5.0]"] * 4
