from setuptools import find_packages, setup

# pretrain_gpt.py ships as a module, so that `torchrun -m pretrain_gpt` works from any folder.
setup(
    packages=find_packages(include=["megatron_lite*"]),
    package_data={
        "megatron_lite.kernels": ["*.cpp", "*.h"],
        "megatron_lite.tools.plot_run": ["*.html", "*.js"],
    },
    py_modules=["pretrain_gpt"],
)
