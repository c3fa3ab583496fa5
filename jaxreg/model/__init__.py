"""The model: data, parameters, priors, noise and the objectives."""
