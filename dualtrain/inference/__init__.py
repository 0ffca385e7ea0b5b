"""Using a trained run: predictions, features, heat maps and exports.

trained.py opens one run, and ensemble.py several. job.py scores images with them, with test-time augmentation.
inputs.py and raw.py turn what the user gives into samples. rows.py and submission.py decide which rows are written.
"""
