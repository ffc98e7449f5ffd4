.PHONY: run test test-servers lint

# A throwaway Redis with snowshed in front of it. PORT=6381 moves snowshed.
run:
	@scripts/run.sh

# Every test. ONLY=cluster runs those with that word in their name.
test:
	@scripts/test.sh $(ONLY)

# The black-box tests on Redis 8 and Valkey.
test-servers:
	@scripts/test-servers.sh $(ONLY)

lint:
	@scripts/lint.sh
