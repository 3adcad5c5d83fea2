"""The numbers that decide a verdict, each with what it rests on. `docs/budgets.md` has the model of rounding."""

#: A limit is this many RMS deviations of the draws. Noise is `u` where true rounding errs by about 0.35 `u`, so this is
#: some ten true deviations. `benchmarks/fused_ops.py` prints how much of it each correct kernel uses.
MARGIN = 4
#: 16 draws give a deviation to within 18%. 128 give it to within 6%, and show a decision that flips once in fifty.
FIRST_DRAWS, MOST_DRAWS = 16, 128
#: More draws are made if no more than this share of the elements is over, or this many. One flip moves a whole row.
FEW_SHARE, FEW_ELEMENTS = 1 / 50, 8
#: Among the million elements of a whole model, 16 draws underrate some by half. 128 would take eight times as long.
WHOLE_MODEL_MARGIN = 2

#: A transform's intermediates are a few times larger than the results that they cancel to. So under `winograd`, each
#: element of a convolution gets this many times the largest summing error in its plane.
TRANSFORM_GROWTH = 4

#: An aggregate may be this many standard errors off, which chance exceeds once in 16,000 tests.
DEVIATIONS = 4
#: The mean signed error that is allowed, in units of roundoff. Truncation leans by 0.72, and rounding by none.
LEAN = 0.35

#: An excess of up to this many budgets is asked about again. Correct kernels were seen at 1.04 to 1.4 on single seeds.
NARROW = 2.0
#: A small excess counts as a fault only if it recurs in enough calls on fresh data. That turns odds of 1 in 100 into
#: 1 in 3,400.
COMES_BACK, FRESH_CALLS = 2, 3

#: No error is called rounding that leaves fewer bits than this, or is this many FP32 budgets, unless a waiver admits
#: it. An FP32 result that is rounded to bf16 keeps 8 bits, and is some 5,000 budgets off.
LEAST_BITS, GROSS = 1, 2**14
#: Within this many budgets, a result with few bits left is one that cancels, and no correct kernel keeps many more.
SLIGHT = 8
#: Rounding that a reference does in Python, out of the tape's sight, is taken to leave at least this many bits.
LEAST_BITS_IN_DOUBT = 3

#: A training step's limit is MARGIN times the widest of this many runs with other roundings. It is a norm over a whole
#: tensor, which few draws give well. `benchmarks/training_setups.py` prints how much of it each correct set-up uses.
TRAINING_DRAWS = 3
#: Before a difference stands, two more runs move everything this much further, in opposite ways. A smooth model then
#: moves by some 80 steps of FP32. One that moves by more than KINK has a ReLU or a router on an edge, which may flip.
FURTHER, KINK = 16, 512
#: An optimizer's own arithmetic may err by this many steps of the dtype, as a share of the update.
OPTIMIZER_STEPS = 4
#: No gradient is judged whose limit is this share of itself.
BLIND_SHARE = 0.5
#: A cheap run goes on for this many steps past the judged ones, for its rates, its averages and a resume. That is about
#: a second of a tiny model. The second number limits the products of weights and rows in all of them.
LATER_STEPS, LATER_WORK = 32, 2e9
#: Two sets of random first weights differ in scale if their moments lie this many standard errors apart. A model has
#: hundreds of tensors, and some have only a few elements.
FIRST_ERRORS = 8

#: A resume is followed for this many steps, unless two epochs end sooner. A Trainer has those within its own number.
RESUME_STEPS, RESUME_STEPS_IN_A_TRAINER = 100, 24
#: A loop's first checkpoints are awaited for this many steps, and this many seconds.
RESUME_WAITS, RESUME_SECONDS = 500, 120
#: A device that does not repeat itself runs this many more times. A resumed run may lie this many times as far from the
#: whole one as the furthest of them. `benchmarks/resumes.py --noise` prints how much of that correct ones use.
RESUME_REPEATS, RESUME_MARGIN = 3, 10
#: A new process may add in another order, as DDP does until it has rebuilt its buckets. That is this many roundings.
RESUME_ROUNDINGS = 4
#: A model with fewer elements than this runs on for all of that wait, if a counter differs and no step does yet.
RESUME_SMALL = 10**6

#: A model's promises, and a port, may be off by this many times what rounding noise in each op moves them.
#: `benchmarks/model_sweep.py` and `benchmarks/ports.py` print how much of that sound ones use.
NOISE_MARGIN = 8
