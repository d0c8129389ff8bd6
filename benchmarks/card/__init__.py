"""Every check and benchmark that needs a GPU: `make card`.

`stages` lists the jobs, and `jobs` and `torch_model` hold them. `runner` gives each job a process, which `guard` ends
when the runner does. `figures` keeps what the jobs find, and `targets` compares that with our aims.
"""
