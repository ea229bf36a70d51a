"""Where two sets of vetoes make another compiler decide a model differently."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from discovery.gates.plan_diff import Change, Model, Place, Plans, Setting, Side
from discovery.mining.mine import Mined, mine
from featurize import features_of
from hostutil.errors import FusemineError
from opgraph.fusion.sample import Sample
from opgraph.graph import Graph
from rule_export.language.ast import Rule
from rule_export.match.rule_match import matches


class CompilerPlans(Plans):
    """The compiler fuses each mined sample unless a rule keeps it apart, whatever befalls the others."""

    @property
    def settings(self) -> list[Setting]:
        return [Setting(optimised=False, over_starter=False)]

    def places(self, before: Collection[Rule], after: Collection[Rule], setting: Setting) -> Iterator[Place]:
        for model, sample in self._decisions:
            old, new = _vetoes(before, sample), _vetoes(after, sample)
            if bool(old) != bool(new):
                fused, apart = Side((sample.group.working_nodes,)), Side(sample.parts)
                change = Change(sample.group, *((fused, apart) if new else (apart, fused)))
                yield Place(change, model, new, old)

    def over_starter(
        self, places: Iterable[Place], before: Collection[Rule], after: Collection[Rule]
    ) -> Iterator[Place]:
        """The starter rules could only take places away."""
        return iter(())

    def firing(self, rules: Collection[Rule], setting: Setting) -> set[str]:
        return {rule_id for _, sample in self._decisions for rule_id in _vetoes(rules, sample)}

    def _graph(self, model: Model, optimised: bool) -> Graph | None:
        return None

    @cached_property
    def _decisions(self) -> list[tuple[Model, Sample]]:
        """Each as often as it occurs. Models of the same sizes are mined together, on all cores."""
        found = []
        for dims in dict.fromkeys(tuple(model.dims.items()) for model in self.models):
            by_path = {model.path: model for model in self.models if tuple(model.dims.items()) == dims}
            try:
                mining = mine(
                    list(by_path),
                    dict(dims),
                    target=self.target,
                    cache_dir=self._cache_dir,
                    progress=self._progress,
                )
            except FusemineError as error:
                self.unread |= dict.fromkeys(by_path.values(), str(error))
                continue
            self.unread |= {by_path[bad.path]: bad.reason for bad in mining.skipped}
            named = {mined.name: by_path[mined.path] for mined in mining.models}
            found += [(named[name], each.sample) for each in mining.merges for name in _occurrences(each)]
        return found


def _occurrences(mined: Mined) -> list[str]:
    return [origin.model for origin in mined.origins for _ in range(origin.count)]


def _vetoes(rules: Collection[Rule], sample: Sample) -> frozenset[str]:
    features = features_of(sample)
    return frozenset(rule.id for rule in rules if rule.overrules and matches(rule, sample, features))
