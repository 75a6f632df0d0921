"""Step sizes chosen for the user, and the reasons when they do not work.

choice          `tune`: reads the arguments, and hands a problem to one of the next two
two_time_scale  α, β and the warm-up of `TwoTimeScaleSGD`
linear          the step size and burn-in of `LSA`
pilots          trial runs, and the search that both use

diagnosis       `diagnose`: which checks an algorithm gets
assumptions     the checks of a problem
horizon         the checks of its step sizes, and the step from which the rate shows
report          `Diagnosis`, as data and as text

compilation     `jit` for the user's code
estimate        `estimate_step_size`: a constant step for linear SA, from samples alone
stream          one path of samples, read as matrices or through a probe
plug_in         the threshold of the samples' own moments
matrix_free     the largest trial step under which a probe shrinks
"""
