"""Every tuning constant of pricing, with its reason. docs/pricing-internals.md describes the mechanisms.

A memory is the share of a record that is kept at each step, so 0.99 remembers about the last hundred steps.
"""

# --- Buying drafts ---

# A hold must beat holding nothing by this share, since prices are noisy and a tie is not worth the risk.
HOLD_MARGIN = 0.02

# A chain ends early only under this share of the weakest chance that was paid for, so that a chain which is as good as
# expected always reaches its depth.
SHARE_OF_WEAKEST = 0.8

# A lane whose chain got no rows waits this many rounds for a trial hold. Each failure doubles the wait, up to the
# longest.
FIRST_PROBE_WAIT = 8
LONGEST_PROBE_WAIT = 128

# That trial hold is shallow, since it will probably be wasted.
PROBE_DEPTH = 2

# The chance that holds go on with a drafter that has lost time before. If they stop, catching up was for nothing.
DOUBTED_TRUST = 0.1

# Catching up is repaid over the rest of a reply, whose average length is taken as this until some have ended.
PRIOR_REPLY_TOKENS = 256

# Kept with each reply, so that the average follows a change of workload within some thirty replies.
REPLY_LENGTH_MEMORY = 0.97

# --- How often to decide ---

# Deciding takes time. For every so many rounds in a row with no draft, one more goes undecided, up to a limit.
IDLE_ROUNDS_A_SKIP = 4
MOST_SKIPPED_ROUNDS = 15

# At this share of the lanes that were last planned for, rows may have become cheap, so every round is decided again.
REPLANNED_LOAD = 0.8

# --- Acceptance ---

# A drafter is credited with this until there is evidence, which is enough for it to be tried.
PRIOR_ACCEPTANCE = 0.7

# A record counts only after this many trials. Where holds are costly, one miss would end them until the next retry.
LEAST_TRIALS = 3

# Kept of a drafter's record with each trial, so that it rests on about the last thousand.
ACCEPTANCE_MEMORY = 0.999

# Kept of a lane's own record each round, so that with no holds it decays to its drafter's average.
LANE_MEMORY = 0.95

# In a lane's own estimate, its drafter's average counts as this many trials, since a few outcomes are mostly noise.
AVERAGE_WEIGHT = 12

# A drafter that loses time with less acceptance than this is on probation when it is tried again.
POOR_ACCEPTANCE = 0.4

# A drafter's claims are calibrated in this many bins. More would each have too few outcomes.
CONFIDENCE_BINS = 16

# Copies are calibrated by the length of their match. Longer ones share a record, which also bounds the search.
LONGEST_MATCH = 12

# A copy costs only its rows, so after the longest match it may be this deep, unless the policy names a depth.
DEEP_COPY = 32

# A reply that has left its prediction rejoins it after this many tokens agree. One alone would match almost anywhere.
LEAST_PREDICTION_MATCH = 2

# --- Copies with no other drafts ---

# They must beat plain decoding by this share, for the time that looking them up takes and the run that they may end.
LEAST_COPY_MARGIN = 0.03

# They are bought where they look best, so they are expected to fall short by this much. That counts as so many rounds.
PRIOR_SHORTFALL = 0.02
PRIOR_SHORTFALL_ROUNDS = 8

# One round's shortfall is cut to this, either way, so that an accident counts for little.
MOST_SHORTFALL = 0.3

# Kept of the shortfall with each round of copies, and with each plan that buys none, so that it is tested again.
SHORTFALL_MEMORY = 0.98
IDLE_SHORTFALL_MEMORY = 0.999

# --- Costs ---

# No cost is less than this, so that no rate divides by zero.
LEAST_MS = 1e-3

# A drafter whose price is this far over its calibration may have met a passing load, so it is timed again more often.
SLOW_DRAFTER_RATIO = 1.25

# Lanes that take turns at holds each catch up on this many tokens again and again, so that is part of a hold's cost.
ROUTINE_BACKLOG = 8

# These four are variances of the logarithm of a cost: of one call's noise, of one entry in a table, of the level that
# all entries share, and of that level's change between two calls. The level is far less sure than an entry, since a
# busy machine or a long context moves every entry together.
TIMING_NOISE = 0.05**2
ENTRY_DOUBT = 0.06**2
LEVEL_DOUBT = 0.3**2
LEVEL_WANDER = 0.01**2

# An error in the logarithm of more than this is taken for an accident, unless the next call repeats it.
SURPRISE = 0.2

# Kept of an entry's correction each round, so that an entry which looked costly once is tried again.
ENTRY_MEMORY = 0.99

# --- Checking that holds pay ---

# Only a round without a hold shows what such a round costs, so now and then a hold is skipped. These shares of the time
# go to that: at first, once checks have agreed with the prices, and straight after one that did not.
FIRST_CHECK_SHARE = 0.08
CHECK_SHARE = 0.004
URGENT_CHECK_SHARE = 0.25

# Kept of that share with each check, so that it settles after four.
CHECK_DECAY = 0.4

# A check disagrees if its pass took less than this share of what was believed, which is beyond usual noise.
CHECK_AGREEMENT = 0.9

# This many checks give an interval that is narrow enough to use, and still follow a change.
KEPT_CHECKS = 8

# Earlier savings excuse at most this many rounds of later losses, or a good hour would hide a bad one.
MOST_AUDIT_CREDIT = 8.0

# A loss of between these many rounds, by how noisy the savings are, is put down to chance.
LEAST_ALLOWANCE = 2.0
MOST_ALLOWANCE = 8.0

# Kept each round of the savings' mean and variance, so that they describe about the last ten holds.
SAVINGS_MEMORY = 0.9

# One lane's savings vary at least this much. A string of misses looks steady, and is not.
LEAST_LANE_VARIANCE = 0.5

# Under this share of the lanes at which holds failed there is more to gain, so they are tried again at once.
LIGHTER_LOAD = 0.6

# Tries that fail may take this share of the time, which keeps a useless drafter well within 1% of plain decoding. Each
# further failure halves it, down to the least.
TRIAL_SHARE = 0.0025
LEAST_TRIAL_SHARE = TRIAL_SHARE / 4

# A shorter gap between holds is a check, or lanes taking turns, and must not wipe the drafter's record.
LEAST_COOLDOWN_ROUNDS = 8

# --- Overlap ---

# Overlap must beat the sequential loop by this share, since its price rests on more guesses than a hold's.
OVERLAP_MARGIN = 0.03

# The numbers of guesses that are priced. Doubling covers the range in few steps.
GUESSES_A_LANE = 1, 2, 4, 8, 16

# The chance that each guess in turn is right, given that those before it were not. After a rejection the drafter's
# first choice is already known to be wrong. These priors count as so many trials.
GUESS_AFTER_A_REJECTION = (0.4, 0.25, 0.2)
GUESS_AFTER_ALL_ACCEPTED = (0.7, 0.4, 0.25)
GUESS_PRIOR_TRIALS = 10

# Deciding takes time, so a decision against overlap stands for this many rounds, unless the load changes.
OVERLAP_PAUSE_ROUNDS = 8

# Kept of a bad experience with each such decision, so that overlap is tried again in the end.
OVERLAP_MEMORY = 0.985

# Its costs are medians of this many calls, since calls that share a device vary widely.
OVERLAP_SAMPLES = 7

# A pass within this ratio of its price was not slowed by the call beside it, so its time can be learnt from.
UNSLOWED_RATIO = 1.05

# Staggering must beat every other way by this share, since it also doubles the passes that a prompt waits for.
STAGGER_MARGIN = 0.05

# --- Shadow holds ---

# A record of this many drafts tells a useless drafter from a good one. With fewer, nothing costly is bought.
LEAST_TESTED_DRAFTS = 12

# An untested drafter is tried for real at once only if its prior promises this gain, since waiting then costs more.
UNTESTED_GAIN = 0.3

# No shadow hold is sent under a load at which even this acceptance would not pay.
NEARLY_PERFECT = 0.96

# A shadow hold is small, so that it is soon answered and soon tested.
SHADOW_LANES = 8
SHADOW_DEPTH = 4

# So many follow each other at once. After that they keep the drafter busy for this share of the time.
QUICK_SHADOW_HOLDS = 16
SHADOW_SHARE = 0.01

# Kept of the drafter's record with each of those, so that it follows a change within some twenty.
SHADOW_MEMORY = 0.95

# --- The critical path ---

# Holds are planned during the pass only once this many have been bought, with no more than a round between any two.
# Before that, one pass's outcome may well change the plan.
STEADY_HOLDS = 4

# An early plan buys one hold too many when a lane starts to copy. Above this price, that costs more than planning late.
MOST_EARLY_HOLD_MS = 10.0

# --- Running ahead ---

# It must save this share of a pass, to repay the pass that is wasted at the end of a reply or that a new request waits
# for.
LEAST_RUN_SAVING = 0.05

# Once it is used, the saving may fall by this factor, since each stop measures it again with new noise.
RUN_HYSTERESIS = 2

# A run starts after this many plans in a row buy nothing. One or two are a check of the prices, or the end of a reply.
UNPAID_PLANS = 3

# A run is allowed between these many passes: enough to make renewals rare, and few enough to stop if its coordinator
# dies.
LEAST_RUN_PASSES = 32
MOST_RUN_PASSES = 256

# Stopping a run to try drafts costs some rounds. Stops that are not repaid may take this share of the time.
STOP_SHARE = 0.001

# That limit applies once stops have lost this many rounds' overhead, which is about what one stop costs.
MOST_STOP_DEBT = 4

# Earlier gains pay for at most this many passes of such losses.
MOST_STOP_CREDIT = 16

# --- Heads ---

# A lane that stops asking for features gets a gap. So after its last hold it asks for up to this many more rounds, as
# long as those features cost no more than this share of one pass in all.
MOST_IDLE_ROUNDS = 16
MOST_IDLE_PASSES = 0.25

# Missing features are computed again at least this many at a time, or a long gap would never close. More are added
# while they lengthen the pass by no more than this share.
LEAST_RECOMPUTED_ROWS = 16
RECOMPUTING_SHARE = 0.25

# A prompt's features travel during its next pass, so only those of its last pass are waited for. A pass therefore makes
# at most so many bytes of them for one prompt, but never has so few rows that it would spend its time reading weights.
MOST_TAPPED_BYTES = 4 * 2**20
LEAST_TAPPED_ROWS = 512

# What a head would earn is worked out only once in this many rounds, since that takes time.
OUTLOOK_ROUNDS = 8

# --- Prompts beside decoding lanes ---

# Prompt rows may make a pass this many times as long, which bounds the gap between a stream's tokens.
MOST_PREFILL_SLOWDOWN = 2.5

# No reader notices a pass this short, so it is never cut.
UNNOTICED_MS = 50.0

# With fewer prompt rows, a pass would spend its time reading weights.
LEAST_PREFILL_ROWS = 16

# --- Canaries ---

# Each side needs this many lanes, counting short ones as fractions, before the spread between lanes means anything.
LEAST_CANARY_LANES = 6

# --- Collecting samples ---

# Collecting may get ahead of its share, or behind it, by what it would earn in this much of the target's time.
COLLECTING_WINDOW_MS = 30_000.0

# What a row's top choices cost on a CPU, with one part for each of its logits. A GPU takes less.
CHOICES_MS_A_ROW = 0.02
CHOICES_MS_A_SCORE = 2e-6
