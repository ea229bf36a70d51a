"""Which samples get the budget, on made-up times whose law is known."""

from collections import defaultdict
from itertools import islice

from discovery.dataset.decision_kind import decision_kind_of, rival_single_ops
from discovery.sampling.active_learning import Chooser
from discovery.sampling.gaussian_process import Posterior, point_of
from discovery.sampling.near_thresholds import around_thresholds
from discovery.sampling.queue import in_order
from discovery.sampling.synthetic_cases import hard_cases
from featurize import features_of
from kernelgen.lower.group import lowers_to_strides
from rule_export.language.parser import parse_rules
from tests.discovery.made_up import label_of, mining_of, small_zoo


def keys_of(samples, count=None):
    return [mined.sample.key for mined in islice(samples, count)]


def chosen_under(speedup_of, offers, count):
    labels = {}
    for mined in islice(Chooser(labels.get).choose(offers), count):
        labels[mined.sample.key] = label_of(mined.sample, speedup_of(mined.sample))
    return list(labels.values())


def test_labels_go_where_the_decision_is_in_doubt():
    offers = list(islice(in_order(mining_of("lstm", "unet_block")), 600))

    def layout_labels(doubtful):
        def speedup_of(sample):
            in_doubt = (sample.group.family == "layout") == doubtful
            return (0.8, 1.25)[int(sample.key, 16) % 2] if in_doubt else 2.0

        return sum(each.sample.group.family == "layout" for each in chosen_under(speedup_of, offers, 200))

    assert layout_labels(doubtful=True) > 1.5 * layout_labels(doubtful=False)


def test_a_sample_like_many_others_is_worth_more_than_an_outlier_until_one_of_them_is_chosen():
    crowd, outlier = (point_of(defaultdict(int, bytes_moved=size)) for size in (0, 2**40))
    posterior = Posterior([(crowd + 5, 2.0)] * 20, [], [crowd] * 4 + [outlier], [1.0] * 5, 0.2)
    assert posterior.utility()[0] > posterior.utility()[4]
    for at in range(3):
        posterior.await_label(at)
    assert posterior.utility()[3] < posterior.utility()[4]


def test_every_offer_is_given_once_and_a_rerun_passes_its_labels_through():
    offers = list(islice(in_order(mining_of("preprocessing")), 90))
    first = chosen_under(lambda sample: 1.5, offers, 40)
    again = keys_of(Chooser(lambda key: None, first).choose(offers))
    assert sorted(again) == sorted(keys_of(offers))
    assert set(again[:40]) == {each.sample.key for each in first}


def test_a_seed_gives_another_order():
    first, same, other = (keys_of(in_order(mining_of("lstm"), seed), 40) for seed in (1, 1, 2))
    assert first == same and set(first) != set(other)


def test_hard_cases_come_with_the_families_that_the_models_hold():
    samples = [mined.sample for mined in hard_cases(small_zoo())]
    assert all(lowers_to_strides(sample.group) for sample in samples)
    last_ops = {tuple(s.group.nodes[part[-1]].op for part in s.parts) for s in samples}
    wanted = {
        ("Exp", "Add"),
        ("Concat", "MaxPool"),
        ("Concat", "LayerNormalization"),
        ("Gather", "ReduceSum"),
    }
    assert wanted <= last_ops and ("Sub",) * 64 in last_ops
    assert any(features_of(sample)["recompute"] > 100 for sample in samples)
    assert "gather" not in {mined.sample.group.family for mined in hard_cases(mining_of("lstm"))}


def test_a_merge_with_a_gather_brings_its_single_op():
    merges = {decision_kind_of(mined.sample).name: mined.sample for mined in mining_of("dlrm").merges}
    [single_op] = rival_single_ops(merges["gather_into_reduce"])
    assert single_op.is_single_op and single_op.group.family == "gather"
    assert not rival_single_ops(merges["matmul_into_pointwise"])


def test_samples_lie_close_on_both_sides_of_a_threshold():
    guard = "bytes_moved >= 8 KiB and ops <= 2"
    rules = parse_rules(f"rule r for cpu {{ pattern pointwise -> pointwise guard {guard} rewrite fuse }}")
    near = [features_of(mined.sample) for mined in around_thresholds(rules, mining_of("lstm"))]
    sizes = [features["bytes_moved"] for features in near if features["ops"] == 2]
    assert any(4096 <= size < 8192 for size in sizes) and any(8192 <= size <= 16384 for size in sizes)
    assert any(features["ops"] == 3 for features in near)
    assert all(features["ops"] <= 2 or features["bytes_moved"] >= 8192 for features in near)
