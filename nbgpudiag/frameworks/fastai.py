"""fastai's Learner."""

from nbgpudiag.frameworks.framework import Framework

FASTAI = Framework(name="fastai", packages=("fastai",))
