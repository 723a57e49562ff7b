from blockfp8.cli import app

app(prog_name="blockfp8")
