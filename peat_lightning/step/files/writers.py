"""The functions of other libraries that open a file in C or in Rust, and so out of our sight."""

#: By module: the function or the method, and the place and the name of its path. A method's object counts.
WRITERS = {
    "torch.jit": [("RecursiveScriptModule.save", 1, "f"), ("save", 1, "f")],
    "torch.profiler": [("profile.export_chrome_trace", 1, "path")],
    "tokenizers": [("Tokenizer.save", 1, "path")],
    "pandas": [(f"DataFrame.to_{kind}", 1, "path") for kind in ("parquet", "feather", "orc")],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where")],
    "torchvision.io": [("write_file", 0, "filename"), ("write_png", 1, "filename"), ("write_jpeg", 1, "filename")],
    "cv2": [("imwrite", 0, "filename")],
}
#: Methods that are given a folder, choose their files' names themselves, and return those.
FOLDER_WRITERS = {"tokenizers.models": [("Model", "save")]}
