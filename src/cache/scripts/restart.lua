-- Makes the times of the header ARGV[1] count from when Redis wrote it, unless the key has been written since.
local key = KEYS[1]
if redis.pcall('getrange', key, 0, 37) ~= ARGV[1] then return end
local due, born, _, stale = struct.unpack('>I6I6I6I6', ARGV[1], 11)
local time = redis.call('time')
time = time[1] * 1000 + math.floor(time[2] / 1000)
local delay = math.min(time + redis.call('pttl', key) - due - stale, time - born)
if delay > 0 then redis.call('setrange', key, 10, struct.pack('>I6I6', due + delay, born + delay)) end
