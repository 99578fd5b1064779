"""fastai's Learner."""

from nbgpudiag.frameworks.base import Framework

FASTAI = Framework(name="fastai", packages=("fastai",))
