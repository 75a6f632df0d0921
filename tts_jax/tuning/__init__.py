"""Step sizes chosen for the user.

estimate     `estimate_step_size`: a constant step for linear SA, from samples alone
stream       one path of samples, read as matrices or through a probe
plug_in      the threshold of the samples' own moments
matrix_free  the largest trial step under which a probe shrinks
long_rows    a ceiling on the threshold of a data set, from its longest rows
"""
