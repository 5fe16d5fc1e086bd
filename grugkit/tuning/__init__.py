"""The steps of a sweep: plan, measure, store, race, search ranges, confirm."""
