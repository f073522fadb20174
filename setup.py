from setuptools import find_packages, setup

# pretrain_gpt.py ships as a module, so that `torchrun -m pretrain_gpt` works from any folder.
setup(packages=find_packages(include=["megatron_lite*"]), py_modules=["pretrain_gpt"])
