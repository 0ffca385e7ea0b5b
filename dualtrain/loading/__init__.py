"""From a step's number to its batch, on the host.

sampler.py picks the step's samples, cropping.py their crops, and draws.py the random numbers of their augmentation.
requests.py joins the three, and loader.py reads and decodes the images into a `Batch`. Where the backbone is
frozen, feature_loader.py fills it with the features in a feature_store.py instead.
"""
