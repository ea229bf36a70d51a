"""What each architecture's rules may learn from. The labels are made up."""

from discovery.evaluation.learned_policies import as_given, coverage_of, leaving_each_out, seen_shares
from discovery.evaluation.policies.plan_space import PlanSpace
from discovery.evaluation.policies.registry import plan_region
from discovery.evaluation.regions import regions_in
from discovery.sampling.label_source import Source
from gpu_profiler.labels.store import LabelStore
from tests.discovery.made_up import DEVICE, label_of, mining_of


def labels_of(mining, speedup_of):
    store = LabelStore()
    labels = [label_of(mined.sample, speedup_of({o.model for o in mined.origins})) for mined in mining.merges]
    store.merge(labels, {mined.sample.key: mined.origins for mined in mining.merges})
    return store


def test_an_architecture_is_planned_by_what_the_others_taught():
    mining = mining_of("lstm", "preprocessing")
    store = labels_of(mining, lambda models: 2.0 if "lstm" in models else 0.5)
    evaluated = leaving_each_out(mining, Source(store, DEVICE), seed=0)
    lstm, preprocessing = mining.models
    for model, fuses in ((lstm, False), (preprocessing, True)):
        space = PlanSpace(regions_in([model])[0].group, "cpu")
        assert bool(evaluated.rules[model.architecture]) == fuses
        assert (
            plan_region(evaluated.policies["classifier"][model.architecture], space) != space.unfused
        ) == fuses
    assert coverage_of(mining, evaluated.rules)[1]["lstm"] == 0


def test_a_model_is_known_by_its_labels_and_its_classifier_never_sees_them():
    store = labels_of(mining_of("lstm"), lambda models: 2.0)
    assert seen_shares(mining_of("lstm", "preprocessing"), [store]) == {"lstm": 1, "preprocessing": 0}
    source = Source(store, DEVICE)
    assert list(as_given(mining_of("lstm"), (), (), source, 0).policies) == ["rules"]
    assert list(as_given(mining_of("preprocessing"), (), (), source, 0).policies) == ["classifier", "rules"]
