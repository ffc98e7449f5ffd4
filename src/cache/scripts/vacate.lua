-- Deletes a value that a reader was told is missing, ahead of its fill. That value has at most ARGV[1]
-- milliseconds left, so one with more is a newer value and stays.
local left = redis.call('pttl', KEYS[1])
if left >= 0 and left <= tonumber(ARGV[1]) then redis.call('pexpire', KEYS[1], 0) end
